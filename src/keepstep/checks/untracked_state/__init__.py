"""The check for attributes that change during training, but that no checkpoint holds.

`check.py` decides which objects to inspect at which save, and warns. `unsaved_attributes.py` finds
the attributes that an object's saved state omits, and `fingerprints.py` detects that they have
changed. `library_attributes.py` filters out a framework's own caches and flags, and
`keras_settings.py` covers settings that change before the first save.
"""
