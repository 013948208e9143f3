"""Physics engines behind one interface: native MuJoCo, MJX and MuJoCo Warp."""
