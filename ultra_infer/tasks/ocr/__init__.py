"""Reading text as PP-OCR does: find the lines, turn them upright, and recognise them. It needs OpenCV."""
