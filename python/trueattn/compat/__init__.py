"""Drop-in replacements for other libraries' attention calls. Import the module that you need."""
