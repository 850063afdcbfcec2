"""Reading, preprocessing and drawing images, audio and text."""
