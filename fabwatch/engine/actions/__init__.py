"""Which actions the incidents call for, and whether the guards allow them. It is all pure."""
