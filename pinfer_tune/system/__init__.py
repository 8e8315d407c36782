"""What every other package needs: errors, units, files, processes, locks and the native module."""
