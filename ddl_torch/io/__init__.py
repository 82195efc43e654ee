"""Readers and writers of arrays with geometry. Each format's library is imported on first use."""

from ddl_torch.io.ct.npz import Sinogram, write_sinogram
from ddl_torch.io.ct.options import SinogramOptions
from ddl_torch.io.ct.projections import Projections, read_projections
from ddl_torch.io.files.atomic import stage_output, write_atomically
from ddl_torch.io.image.discovery import DiscoveryResult, find_scans, read_scan
from ddl_torch.io.image.writing import check_output, supports_colour, write_scan
from ddl_torch.io.input_detection import detect_input_kind
from ddl_torch.io.mri.opening import check_complex_output, find_kspace, open_kspace, write_kspace
from ddl_torch.io.mri.raw_scan import RawScan, RawSlice
from ddl_torch.io.scan import Scan, create_blank_scan

__all__ = [
    "DiscoveryResult",
    "Projections",
    "RawScan",
    "RawSlice",
    "Scan",
    "Sinogram",
    "SinogramOptions",
    "check_complex_output",
    "check_output",
    "create_blank_scan",
    "detect_input_kind",
    "find_kspace",
    "find_scans",
    "open_kspace",
    "read_projections",
    "read_scan",
    "stage_output",
    "supports_colour",
    "write_atomically",
    "write_kspace",
    "write_scan",
    "write_sinogram",
]
