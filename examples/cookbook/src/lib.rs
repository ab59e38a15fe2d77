//! Small programs that each teach one part of scopetree.
