"""File formats that are not read as tables, known by their first bytes, so that a refusal can name them."""

import re

SIGNATURES = {
    rb"\xd0\xcf\x11\xe0": "an old Excel workbook (.xls), or one with a password",
    rb"PK\x03\x04.{26}mimetypeapplication/vnd\.oasis": "an OpenDocument file (.ods)",
    rb"PK\x03\x04.{26}[ -~]{1,80}\.npy": "a file of numpy arrays (.npz), which the Dataset Arrays reads",
    rb"PK\x03\x04.{26}[ -~]{1,80}/data\.pkl": "a PyTorch file (.pt)",
    rb"\x93NUMPY": "a single numpy array (.npy)",
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb"\x89HDF|.{512}\x89HDF": "an HDF5 file",
    rb"MATLAB \d\.\d MAT-file": "a MATLAB file (.mat)",
    rb"SQLite format 3": "an SQLite database",
    rb"(ARROW1|FEA1)\x00|\xff\xff\xff\xff": "an Arrow or Feather file",
    rb"Obj\x01": "an Avro file",
    rb"ORC[\x00-\x08\x0a\x11]": "an ORC file",
    rb"\$FL[23]@": "an SPSS file (.sav)",
    rb"<stata_dta>|[\x71-\x73][\x01\x02]\x01\x00": "a Stata file (.dta)",
    rb"\x00{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}": "a SAS file",
    rb"RD[XA][23]\n|X\n\x00\x00\x00[\x02\x03]": "an R file (.rds or .RData)",
    rb"%PDF-": "a PDF document",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\x00|MM\x00\*": "an image",
    rb"\x28\xb5\x2f\xfd": "packed with zstd",
    rb"7z\xbc\xaf|Rar!\x1a|.{257}ustar *\x00": "an archive (7z, rar or tar)",
    rb"(?i)(\xef\xbb\xbf)?\s*<(\?xml|!doctype|html|table)": "an XML or HTML document",
}


def format_of(content: bytes) -> str | None:
    """In words that complete "this file is"."""
    return next((name for pattern, name in SIGNATURES.items() if re.match(pattern, content, re.DOTALL)), None)
