"""Says what a file is that was sent by mistake, from its content."""

import json
import re
import zipfile
from typing import BinaryIO

from gradserve_common.protocol.tensorfile import looks_like_safetensors

SAVE_IT_AGAIN = "Save the tensors with safetensors, numpy.savez or torch.save, and send that file."
FETCH_IT_AGAIN = "Download or save the file again, and check its size."
UNPACK_IT = "Unpack it, and send the file inside."
_SEND_THE_SOURCE = "Send the model's source with its state_dict, or give the nn.Module itself to the SDK."
_NAME_THE_TARGET = (
    "As data, name its target: gradserve.Table(path, target=…), --target, or over HTTP `target` beside the file. "
    "It must be CSV or Parquet, with a header."
)

# A protobuf whose first field, ir_version, is small, and is followed by another field of ONNX's ModelProto.
_ONNX = re.compile(rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")
_BINARY = {
    rb"\x89HDF": ("an HDF5 file", f"Read it with h5py. {SAVE_IT_AGAIN}"),
    rb"MATLAB \d": ("a MATLAB file", f"Read it with scipy.io.loadmat. {SAVE_IT_AGAIN}"),
    rb"x[\x01\x5e\x9c\xda]": ("compressed with zlib, as by joblib", f"Read it with what wrote it. {SAVE_IT_AGAIN}"),
    rb"GGUF": ("a GGUF file", SAVE_IT_AGAIN),
    rb"....TFL3": ("a TensorFlow Lite model, which gradserve does not run", _SEND_THE_SOURCE),
    rb"PAR1|ARROW1|\xff\xff\xff\xff": ("a Parquet or Arrow table", _NAME_THE_TARGET),
    rb"\x00\x00[\x08-\x0e][\x01-\x04]": ("an IDX file, as MNIST comes in", SAVE_IT_AGAIN),
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\x00|MM\x00\*|RIFF....WEBP|BM....\x00{4}": (
        "an image",
        f"Decode it, and resize and normalise it as the model expects. {SAVE_IT_AGAIN}",
    ),
    rb"RIFF....WAVE|fLaC|OggS|ID3[\x02-\x04]|....ftyp": ("an audio or video file", f"Decode it. {SAVE_IT_AGAIN}"),
    rb"7z\xbc\xaf|Rar!|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18": ("a 7z, RAR, Zstandard or LZ4 archive", UNPACK_IT),
}
_TEXT = {
    r"version https://git-lfs": ("a Git LFS pointer, not the file itself", "Run `git lfs pull` and send it again."),
    r"(\.\./)*(\.git)?/annex/objects/": ("a git-annex pointer, not the file itself", "Run `git annex get` first."),
    r"<(!doctype|html|head|body|\?xml|!--)": (
        "an HTML or XML page, probably saved in place of a download",
        "Download the file itself; the link may need a login or a confirmation.",
    ),
    r'\{.*"weight_map"': ("the index of a sharded checkpoint", 'Send the files that it lists, as {"shards": [...]}.'),
    r"[{\[]": ("JSON text", f'Put JSON arrays in the request, as {{"inline": ...}}. Or: {SAVE_IT_AGAIN}'),
    r"(.*\n)?(import \w|from [\w.]+ import |class \w+[(:]|def \w+\()": (
        "Python source",
        "Code belongs in the model's `source`. Check that two files were not swapped.",
    ),
    r".*[,;\t][^\r\n]*[\r\n]|[-+.\deE\s,;]+\Z": ("a table as text, such as CSV", _NAME_THE_TARGET),
}


class WrongFormat(Exception):
    """The file is something else: `found` completes "The file is …", and `hint` says what to do."""

    def __init__(self, found: str, hint: str) -> None:
        super().__init__(found, hint)
        self.found, self.hint = found, hint


def exported_model(stream: BinaryIO) -> WrongFormat | None:
    """The refusal of a TorchScript, torch.export or ONNX file, or None for any other. It rewinds the stream."""
    start, found = start_of(stream), None
    if looks_like_safetensors(start):
        return None
    if _ONNX.match(start):
        found = "an ONNX model"
    elif start[4:8] == b"PTMF":
        found = "a TorchScript file for mobile devices"
    elif start.startswith(b"PK"):
        names = [member.filename for member in zip_members(stream) or ()]
        inside = {name.partition("/")[2] for name in names}
        if "constants.pkl" in inside:
            found = "a TorchScript archive"
        elif {"archive_format", "serialized_exported_program.json"} & {*inside, *names}:
            found = "a torch.export (.pt2) archive"
    return WrongFormat(f"{found}, which gradserve does not run", _SEND_THE_SOURCE) if found else None


def other_file(start: bytes) -> WrongFormat:
    """The refusal of a file that begins like this, and is in no format that we read."""
    if not start:
        return WrongFormat("empty (0 bytes)", FETCH_IT_AGAIN)
    for pattern, mistake in _BINARY.items():
        if re.match(pattern, start, re.DOTALL):
            return WrongFormat(*mistake)
    text = start.decode(json.detect_encoding(start), errors="replace").lstrip()
    if not re.search(r"[\x00-\x08\x0e-\x19]", text):
        for words, mistake in _TEXT.items():
            if re.match(words, text, re.DOTALL | re.IGNORECASE):
                return WrongFormat(*mistake)
    return WrongFormat(f"not a safetensors, NumPy or torch.save file: it begins with {start[:16]!r}", SAVE_IT_AGAIN)


def start_of(stream: BinaryIO) -> bytes:
    """Enough of a file to tell what it is. It rewinds the stream."""
    stream.seek(0)
    start = stream.read(512)
    stream.seek(0)
    return start


def zip_members(stream: BinaryIO) -> list[zipfile.ZipInfo] | None:
    """None if it is not a whole zip file. It rewinds the stream."""
    try:
        with zipfile.ZipFile(stream) as archive:
            return archive.infolist()
    except zipfile.BadZipFile:
        return None
    finally:
        stream.seek(0)
