"""Tells PyInstaller how to freeze Ferrule. PyInstaller runs this file; Ferrule never does."""

from PyInstaller.utils.hooks import collect_submodules

# Many modules are imported by name on first use. Each brings the standard modules that it needs.
hiddenimports = collect_submodules("ferrule")

# A proc is a real Python that imports these from the app's folder, and other hosts are sent their
# source. So they stay plain files, outside the app's archive.
module_collection_mode = {"ferrule": "py", "cloudpickle": "py"}

# These are optional and large: they are bundled only if the app imports them itself.
excludedimports = ["numpy", "ray", "torch", "verl", "vllm"]
