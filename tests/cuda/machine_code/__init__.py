"""Static checks of a Hopper kernel's machine code (SASS), which `compile_check` runs."""
