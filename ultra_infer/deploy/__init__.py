"""From a deployment file, a hub id, a folder or a model file to a running task."""
