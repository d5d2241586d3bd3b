use serde_json::json;
use tare_images::Image;

use crate::fixtures::{by_area, cases, image, in_tiles, pair, patches, read, size};

fn checksum(values: &[f32]) -> u32 {
    crc32fast::hash(&values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>())
}

fn assert_bit_for_bit(group: &str) {
    let mut wrong = Vec::new();
    for case in cases(group) {
        let cutting = if let Some(area) = case.get("area") {
            let (min_pixels, max_pixels) = pair(area);
            by_area(min_pixels, max_pixels)
        } else {
            let (longest_edge, tile) = pair(&case["tiles"]);
            in_tiles(longest_edge, tile)
        };
        let image = image(case["file"].as_str().unwrap());
        assert_eq!(image.size(), size(&case), "{case}");
        let checksums: Vec<u32> = patches(&cutting, &image).unwrap().iter().map(|view| checksum(view)).collect();
        if json!(checksums) != case["views"] {
            wrong.push(case.to_string());
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn shrinking_and_stretching_give_the_patches_of_transformers() {
    assert_bit_for_bit("resized");
}

#[test]
fn tiles_come_row_by_row_and_then_the_whole() {
    assert_bit_for_bit("tiled");
}

#[test]
fn every_exif_orientation_is_applied() {
    assert_bit_for_bit("oriented");
}

#[test]
fn every_kind_of_color_becomes_rgb_on_white() {
    assert_bit_for_bit("colors");
}

#[test]
fn a_jpeg_is_within_rounding_of_pillow() {
    let cutting = by_area(1024, 1 << 24);
    for case in cases("jpegs") {
        let name = case.as_str().unwrap();
        let jpeg = image(name);
        let pillows = image(&format!("{name}.png"));
        assert_eq!(jpeg.size(), pillows.size(), "{name}");
        let found = patches(&cutting, &jpeg).unwrap().concat();
        let expected = patches(&cutting, &pillows).unwrap().concat();
        let worst = found.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
        let levels = worst * cutting.std[1] * 255.0;
        assert!(levels < 4.5, "{name}: {levels}");
    }
}

#[test]
fn an_image_is_known_by_its_content() {
    let renamed = Image::new("photo.jpg", read("noise.png")).unwrap();
    assert_eq!(renamed, image("noise.png"));
    assert_eq!((renamed.name(), renamed.file_bytes()), ("photo.jpg", read("noise.png").len()));
    assert_ne!(image("turned-1.png").hash(), image("turned-2.png").hash());
    assert!(format!("{renamed:?}").len() < 100);
}
