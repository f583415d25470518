"""A module that runs on a worker and takes part in local autograd: module → autograd → call."""
