//! The networks, the families that wire them, and audio output.
