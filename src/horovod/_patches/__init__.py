"""Every lasting change that Roundel makes to another library. docs/patches.md lists them.

The modules are imported one by one, so that no library is loaded before the script asks for it.
"""
