//! For the build scripts of the kernels and of the shim.

use std::path::Path;
use std::{fs, io};

const GRIDS: [&str; 6] = ["iq1", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"];

/// Writes `grids.cuh`: the grids of `kernels/quant`, as arrays on the device.
pub fn write_header(folder: &Path) -> io::Result<()> {
    let mut header = String::from("#pragma once\n");
    for name in GRIDS {
        let path = format!("../quant/src/types/grids/{name}.u16");
        println!("cargo::rerun-if-changed={path}");
        let entries: Vec<u16> = fs::read(path)?.as_chunks().0.iter().copied().map(u16::from_le_bytes).collect();
        let list = Vec::from_iter(entries.iter().map(u16::to_string)).join(",");
        header += &format!("static __device__ const u16 GRID_{}[] = {{{list}}};\n", name.to_uppercase());
    }
    fs::write(folder.join("grids.cuh"), header)
}
