//! Reads `fixtures/pixels`, and cuts as its script does.

use std::fs;
use std::path::Path;

use serde_json::Value;
use tare_images::{Cutting, Image, Result, Size, Sizing};

pub fn read(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/pixels").join(name)).unwrap()
}

pub fn image(name: &str) -> Image {
    Image::new(name, read(name)).unwrap()
}

pub fn cases(group: &str) -> Vec<Value> {
    let expected: Value = serde_json::from_slice(&read("expected.json")).unwrap();
    expected[group].as_array().unwrap().clone()
}

pub fn pair(value: &Value) -> (usize, usize) {
    serde_json::from_value(value.clone()).unwrap()
}

pub fn size(case: &Value) -> Size {
    let (width, height) = pair(&case["size"]);
    Size { width, height }
}

fn cutting(merge: usize, sizing: Sizing) -> Cutting {
    Cutting { patch: 16, merge, mean: [0.48, 0.46, 0.41], std: [0.27, 0.26, 0.28], sizing }
}

pub fn by_area(min_pixels: usize, max_pixels: usize) -> Cutting {
    cutting(2, Sizing::Area { min_pixels, max_pixels })
}

pub fn in_tiles(longest_edge: usize, tile: usize) -> Cutting {
    cutting(4, Sizing::Tiles { longest_edge, tile })
}

/// The patches of each view, without a cap.
pub fn patches(cutting: &Cutting, image: &Image) -> Result<Vec<Vec<f32>>> {
    let layout = cutting.layout(image.size(), usize::MAX);
    let views = cutting.cut(image, layout)?;
    let view_values = layout.rows * layout.columns * cutting.merge.pow(2) * cutting.patch_values();
    let mut all = vec![vec![f32::NAN; view_values]; layout.views()];
    for (view, values) in all.iter_mut().enumerate() {
        views.patches(view, values);
    }
    Ok(all)
}
