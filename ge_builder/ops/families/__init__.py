"""One module or package per family. The registry imports them all; a leading underscore marks shared helpers."""
