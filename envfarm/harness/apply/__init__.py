"""`apply`: merges an edit whose unchanged parts are left out, or refuses it."""
