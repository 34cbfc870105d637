"""The entry point by which PyInstaller finds Ferrule's hook."""

import os


def hook_folders() -> list[str]:
    return [os.path.join(os.path.dirname(__file__), "_pyinstaller_hooks")]
