"""The machine: environment, processes, devices and the mesh."""
