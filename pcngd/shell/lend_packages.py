"""Prints a .pth file that lends this interpreter's packages to a virtual environment.

Unlike `venv --system-site-packages`, that also works if this interpreter is itself in a virtual environment.
"""

import sys

if __name__ == "__main__":
    for folder in sys.path:
        if folder.endswith(("site-packages", "dist-packages")):
            print(f"import site; site.addsitedir({folder!a})")
