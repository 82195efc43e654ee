"""Pack a directory of scans into one checksummed file, losslessly or within an error bound."""

from ddl_torch.archive.packing import pack
from ddl_torch.archive.preview import trial
from ddl_torch.archive.unpacking import contents, unpack, verify

__all__ = ["contents", "pack", "trial", "unpack", "verify"]
