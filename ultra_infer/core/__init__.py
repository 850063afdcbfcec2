"""The contracts that everything else stands on."""
