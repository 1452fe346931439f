//! Source layouts, spec rules and the package writer.
