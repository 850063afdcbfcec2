"""A resumable run over many inputs. docs/batch.md describes its files."""
