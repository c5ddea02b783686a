"""The check for attributes that change during training, but that no checkpoint holds.

`check.py` decides which objects to inspect at which save, and warns with the code from `advice.py`.
`unsaved_attributes.py` finds the attributes that an object's saved state omits, by comparing them
with its entries (`state_entries.py`) and with what its `state_dict` reads (`reads.py`).
`fingerprints.py` detects that they have changed, and `expressions.py` says how the user reaches
them. `library_attributes.py` tells a library's attributes from the user's. `watching.py` adds
objects that no checkpoint holds, and `keras_settings.py` covers changes before the first save.
"""
