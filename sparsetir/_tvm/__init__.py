"""Every private or version-sensitive use of TVM."""

from importlib import metadata

from sparsetir.errors import ToolchainError

PINNED = {"apache-tvm": "0.27.0.post1", "apache-tvm-ffi": "0.1.14.post1"}


def check_versions() -> None:
    """Refuses other releases: the API moves with each, and a newer ffi crashes this TVM."""
    for package, wanted in PINNED.items():
        try:
            found = metadata.version(package)
        except metadata.PackageNotFoundError:
            found = "none"
        if found != wanted:
            pins = " ".join(f"{name}=={version}" for name, version in PINNED.items())
            raise ToolchainError(
                f"sparsetir needs {package} {wanted} and found {found}. Run: pip install {pins}"
            )


check_versions()
