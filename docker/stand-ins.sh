#!/usr/bin/env bash
# Builds stand-ins for python:3.12-slim and redis:8-alpine, for an engine that can pull no image.
# Each is Debian's base system, with conda-forge's build of the program in /usr/local.
set -euo pipefail
PATH=$PATH:/usr/sbin

if (($# != 2)); then
    echo "Usage: $0 PYTHON_IMAGE REDIS_IMAGE" >&2
    exit 2
fi
python_image=$1 redis_image=$2
for program in debootstrap docker fakeroot micromamba python3; do
    command -v $program >/dev/null || { echo "$0 needs $program on PATH." >&2; exit 1; }
done
torch_version=$(sed -n 's/^torch==//p' "$(dirname "$0")/../constraints.txt")

work=$(mktemp -d)
trap 'wait; rm -rf "$work"' EXIT
cd "$work"
umask 022

# The first stage only unpacks, so it needs neither root nor a mount. Of the second, the images need only the users.
make_debian() {
    fakeroot debootstrap --foreign --variant=minbase bookworm debian
    cp debian/usr/share/base-passwd/passwd.master debian/etc/passwd
    cp debian/usr/share/base-passwd/group.master debian/etc/group
    rm -rf debian/{debootstrap,dev,proc} debian/var/{cache,lib}/apt debian/usr/share/{doc,info,locale,man,zoneinfo}
    mkdir debian/{dev,proc}
}

install_from_conda_forge() {
    local prefix=$work/$1/usr/local
    micromamba create --yes --quiet --no-pyc --prefix "$prefix" --relocate-prefix /usr/local --channel conda-forge "${@:2}"
    rm -rf "$prefix"/{conda-meta,include,share}
}

# Stands in for PyTorch's index, since the torch of pip's own brings 4 GB of CUDA. Its libraries stay in /usr/local/lib.
move_torch_into_a_wheel() {
    local packages=python/usr/local/lib/python3.12/site-packages record=wheel/torch-$torch_version+cpu.dist-info
    mkdir wheel python/usr/local/wheels
    mv $packages/{functorch,torch,torchgen} wheel
    mv $packages/torch-*.dist-info "$record"
    find wheel -type l -delete
    cp python/usr/local/bin/torch_shm_manager wheel/torch/bin
    cp python/usr/local/lib/libtorch_global_deps.so wheel/torch/lib
    rm "$record"/{INSTALLER,REQUESTED,direct_url.json}
    sed -i "s/^Version: .*/&+cpu/" "$record/METADATA"
    python/usr/local/bin/python -B -m wheel pack --dest-dir python/usr/local/wheels wheel
    find $packages -mindepth 1 -maxdepth 1 ! -name 'pip*' -exec rm -rf {} +
}

make_debian &
debian=$!
install_from_conda_forge redis redis-server=8
install_from_conda_forge python python=3.12 pip wheel "pytorch=$torch_version=cpu_generic*"
move_torch_into_a_wheel
wait $debian

pack() { tar --create --owner 0 --group 0 --numeric-owner --file "$1.tar" -C "$work/debian" . -C "$work/$1" ./usr/local; }
path="ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin"

# The image trusts the authorities that pip trusts here, as a build must behind a proxy or a mirror.
authorities=${PIP_CERT:-$(python3 -c 'import ssl; print(ssl.get_default_verify_paths().cafile)')}
bundle=/etc/ssl/certs/ca-certificates.crt
install -D -m 644 "$authorities" debian$bundle
pack python
docker import --change "$path PIP_CERT=$bundle PIP_FIND_LINKS=/usr/local/wheels" python.tar "$python_image" &
python=$!

# The ids are those of the public image.
echo redis:x:999:1000::/data:/usr/sbin/nologin >>debian/etc/passwd
echo redis:x:1000: >>debian/etc/group
pack redis
mkdir data
tar --append --file redis.tar --owner 999 --group 1000 --numeric-owner data
docker import --change "$path" --change "VOLUME /data" --change "WORKDIR /data" redis.tar "$redis_image"
wait $python
