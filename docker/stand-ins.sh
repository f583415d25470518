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

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
umask 022

# The first stage only unpacks, so it needs neither root nor a mount. Of the second, the images need only the users.
fakeroot debootstrap --foreign --variant=minbase bookworm root
cp root/usr/share/base-passwd/passwd.master root/etc/passwd
cp root/usr/share/base-passwd/group.master root/etc/group
rm -rf root/{debootstrap,dev,proc} root/var/{cache,lib}/apt root/usr/share/{doc,info,locale,man}
mkdir root/{dev,proc}

install_in_usr_local() {
    rm -rf root/usr/local
    micromamba create --yes --quiet --prefix "$work/root/usr/local" --relocate-prefix /usr/local --channel conda-forge "$@"
}
pack() { tar --create --file image.tar --directory root --owner 0 --group 0 --numeric-owner .; }
path="ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin"

# pip in a build trusts the authorities that pip trusts here, as it must behind a proxy or a mirror.
install_in_usr_local python=3.12 pip
authorities=${PIP_CERT:-$(python3 -c 'import ssl; print(ssl.get_default_verify_paths().cafile)')}
install -m 644 "$authorities" root/usr/local/authorities.pem
pack
docker import --change "$path PIP_CERT=/usr/local/authorities.pem" image.tar "$python_image"

# The ids are those of the public image.
install_in_usr_local redis-server=8
echo redis:x:999:1000::/data:/usr/sbin/nologin >>root/etc/passwd
echo redis:x:1000: >>root/etc/group
pack
mkdir data
tar --append --file image.tar --owner 999 --group 1000 --numeric-owner data
docker import --change "$path" --change "VOLUME /data" --change "WORKDIR /data" image.tar "$redis_image"
