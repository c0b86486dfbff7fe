"""Writes the Python stubs for proto/ into the client package. With --check, fails if those there are stale."""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

PROTO = Path(__file__).resolve().parent
STUBS = PROTO.parent / "client" / "inferloom_client" / "v1"
OPEN_INFERENCE = Path("inference/open_inference.proto")


def generate() -> dict[str, str]:
    """The text of each stub, by file name."""
    sources = sorted(path.relative_to(PROTO) for path in PROTO.rglob("*.proto"))
    services = [source for source in sources if re.search(r"^service ", (PROTO / source).read_text(), re.MULTILINE)]
    services.remove(OPEN_INFERENCE)
    mypy_plugin = Path(sys.executable).with_name("protoc-gen-mypy")
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTO}", f"--plugin={mypy_plugin}"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*protoc, f"--python_out={folder}", f"--mypy_out=quiet:{folder}", *sources], check=True)
        subprocess.run([*protoc, f"--grpc_python_out={folder}", *services], check=True)
        stubs = {path.name: _move_to_client(path.read_text()) for path in Path(folder).rglob("*_pb2*")}
    # tritonclient and kserve define the same names, and protobuf's default pool takes each name once.
    name = f"{OPEN_INFERENCE.stem}_pb2.py"
    return stubs | {name: stubs[name].replace("_descriptor_pool.Default()", "_descriptor_pool.DescriptorPool()")}


def _move_to_client(stub: str) -> str:
    """protoc names Python modules after the proto package, and `inferloom` is the server, which a client lacks."""
    return re.sub(r"\binferloom\.v1(?= import |\.\w+_pb2\b)", "inferloom_client.v1", stub)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check

    wanted = generate()
    present = {path.name: path.read_text() for path in STUBS.glob("*_pb2*")}
    stale = sorted(name for name in wanted | present if wanted.get(name) != present.get(name))
    if check and stale:
        sys.exit(f"Stale stubs: {', '.join(stale)}. Run `make proto`.")
    for name in stale:
        if name in wanted:
            (STUBS / name).write_text(wanted[name])
        else:
            (STUBS / name).unlink()


if __name__ == "__main__":
    main()
