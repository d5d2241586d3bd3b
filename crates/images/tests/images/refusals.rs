use tare_images::{Image, MAX_FILE_BYTES, Result, Size};

use crate::fixtures::{by_area, patches, read};

const FILES: [&str; 8] = [
    "alpha.png",
    "baseline.jpg",
    "progressive.jpg",
    "frames.gif",
    "lossless.webp",
    "lossy.webp",
    "lossy-alpha.webp",
    "frames.webp",
];

fn decode(name: &str, bytes: &[u8]) -> Result<Vec<Vec<f32>>> {
    patches(&by_area(1024, 4096), &Image::new(name, bytes.into())?)
}

fn refusal(bytes: Vec<u8>) -> String {
    let message = Image::new("upload", bytes).unwrap_err().to_string();
    assert!(message.starts_with("upload: "), "{message}");
    message
}

fn find(bytes: &[u8], marker: &[u8]) -> usize {
    bytes.windows(marker.len()).position(|window| window == marker).unwrap()
}

/// A PNG whose header claims another size.
fn png_claiming(name: &str, width: u32, height: u32) -> Vec<u8> {
    let mut bytes = read(name);
    bytes[16..24].copy_from_slice([width, height].map(u32::to_be_bytes).as_flattened());
    let checksum = crc32fast::hash(&bytes[12..29]);
    bytes[29..33].copy_from_slice(&checksum.to_be_bytes());
    bytes
}

fn jpeg_claiming(name: &str, width: u16, height: u16) -> Vec<u8> {
    let mut bytes = read(name);
    let frame = find(&bytes, if name == "progressive.jpg" { b"\xff\xc2" } else { b"\xff\xc0" });
    bytes[frame + 5..frame + 9].copy_from_slice([height, width].map(u16::to_be_bytes).as_flattened());
    bytes
}

#[test]
fn the_header_decides_what_is_too_large() {
    assert!(refusal(png_claiming("noise.png", 100_000, 100_000)).contains("100000 x 100000, which is over"));
    assert!(refusal(jpeg_claiming("baseline.jpg", 65_000, 65_000)).contains("which is over"));
    assert!(refusal(png_claiming("noise.png", 10, 2001)).contains("200 times"));
    assert!(refusal(png_claiming("deep-4.png", 8000, 6000)).contains("memory"));
    assert!(refusal(jpeg_claiming("progressive.jpg", 8192, 8192)).contains("memory"));

    assert!(Image::new("thin", png_claiming("noise.png", 10, 2000)).is_ok());
    for photo in [
        png_claiming("alpha.png", 8160, 6144),
        jpeg_claiming("baseline.jpg", 8160, 6144),
        jpeg_claiming("progressive.jpg", 8160, 6144),
    ] {
        assert_eq!(Image::new("photo", photo).unwrap().size(), Size { width: 8160, height: 6144 });
    }
}

#[test]
fn a_webp_cannot_hide_a_large_frame_behind_a_small_canvas() {
    let mut bytes = read("lossy-alpha.webp");
    let frame = find(&bytes, b"VP8 ") + 8;
    bytes[frame + 6..frame + 10].copy_from_slice(&[0xff, 0x3f, 0xff, 0x3f]);
    assert!(refusal(bytes).contains("memory"));
}

#[test]
fn other_formats_and_long_files_are_refused() {
    for bytes in [&b""[..], b"<svg></svg>", b"BM\0\0\0\0\0\0\0\0", b"II*\0\x08\0\0\0"] {
        assert!(refusal(bytes.into()).contains("not a PNG, JPEG, WebP or GIF"));
    }
    let mut long = read("noise.png");
    long.resize(MAX_FILE_BYTES + 1, 0);
    assert!(refusal(long).contains("MiB"));
}

#[test]
fn a_file_cut_short_is_an_error_unless_every_pixel_is_there() {
    for name in FILES {
        let bytes = read(name);
        let whole = decode(name, &bytes).unwrap();
        for length in 0..bytes.len() {
            match decode(name, &bytes[..length]) {
                Ok(views) => assert!(views == whole, "{name} at {length} of {}", bytes.len()),
                Err(error) => assert!(error.to_string().starts_with(name)),
            }
        }
    }
}

#[test]
fn a_jpeg_whose_scan_ends_early_is_an_error() {
    let bytes = read("baseline.jpg");
    let middle = find(&bytes, b"\xff\xda").midpoint(bytes.len());
    assert!(decode("closed", &[&bytes[..middle], b"\xff\xd9"].concat()).is_err());
    assert!(decode("taller", &jpeg_claiming("baseline.jpg", 64, 640)).is_err());
}

#[test]
fn bytes_after_a_jpeg_are_ignored() {
    // Phones append videos and gain maps.
    let bytes = read("baseline.jpg");
    let appended = [&bytes[..], &read("grey.jpg"), b"trailer"].concat();
    assert!(decode("appended", &appended).unwrap() == decode("plain", &bytes).unwrap());
}

#[test]
fn no_changed_byte_causes_a_panic() {
    for name in FILES {
        let bytes = read(name);
        for at in 0..bytes.len().min(700) {
            let mut changed = bytes.clone();
            changed[at] ^= 0x15;
            if let Err(error) = decode(name, &changed) {
                assert!(error.to_string().starts_with(name));
            }
        }
    }
}
