"""The command `run` puts this folder on Python's path, so it must hold nothing but `sitecustomize.py`."""
