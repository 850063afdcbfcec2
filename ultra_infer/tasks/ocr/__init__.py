"""Reading text as PP-OCR does: find the lines, turn them upright, and recognise them.

The loader imports `task` whatever the model is, so that module, `options` and `result` must not import OpenCV. The
other modules need it, and are imported only when an OCR deployment is loaded.
"""
