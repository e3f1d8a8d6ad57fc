"""pgkit inside other projects. Each module imports its project, so import only the one you use."""
