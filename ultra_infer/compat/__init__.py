"""FastDeploy's spellings of our calls."""
