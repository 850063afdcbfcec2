"""Making pictures by denoising."""
