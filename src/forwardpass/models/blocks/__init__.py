"""The parts that families share, written against `ops`. Every tap is named here."""
