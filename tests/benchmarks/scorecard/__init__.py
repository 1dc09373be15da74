"""The detection scorecard."""
