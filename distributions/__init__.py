"""What PyMC needs of ofg. This is the only package that imports PyMC."""
