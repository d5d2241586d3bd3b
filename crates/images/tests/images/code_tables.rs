//! A lossless WebP of one pixel whose code tables outgrow the plan. The fields are those of RFC 9649.

use tare_images::{Image, Result};

use crate::fixtures::{by_area, patches};

#[derive(Default)]
struct Bits(Vec<bool>);

impl Bits {
    /// Appends each value in its number of bits, the lowest first.
    fn put(&mut self, fields: &[(u32, u32)]) {
        for &(value, bits) in fields {
            self.0.extend((0..bits).map(|bit| value >> bit & 1 == 1));
        }
    }

    /// A code for each of these, with that as its only symbol.
    fn put_single_codes(&mut self, symbols: &[u32]) {
        for &symbol in symbols {
            self.put(&[(1, 1), (0, 1), (1, 1), (symbol, 8)]);
        }
    }

    /// A code of 2,048 symbols, each 11 bits long. Their lengths take no bits, as 11 is the only one.
    fn put_wide_code(&mut self) {
        self.put(&[(0, 1), (15 - 4, 4)]);
        self.put(&[(0, 3); 14]);
        self.put(&[(1, 3), (1, 1), (5, 3), (2048 - 2, 12)]);
    }

    fn bytes(&self) -> Vec<u8> {
        self.0.chunks(8).map(|byte| byte.iter().rev().fold(0, |sum, &bit| 2 * sum + u8::from(bit))).collect()
    }
}

/// One black pixel, which uses the last of so many groups of codes.
fn webp(groups: u32) -> Vec<u8> {
    let mut bits = Bits::default();
    // The signature, the size and the version; no transform; a colour cache of 11 bits.
    bits.put(&[(0x2f, 8), (0, 28), (0, 4), (0, 1), (1, 1), (11, 4)]);
    // The image that names each block's group, in its green and its red.
    bits.put(&[(1, 1), (0, 3), (0, 1)]);
    bits.put_single_codes(&[(groups - 1) % 256, (groups - 1) / 256, 0, 0, 0]);
    for _ in 0..groups {
        bits.put_wide_code();
        bits.put_single_codes(&[0, 0, 255, 0]);
    }
    bits.put(&[(0, 11)]);

    let mut data = bits.bytes();
    data.resize(data.len().next_multiple_of(2), 0);
    let length = data.len() as u32;
    [&b"RIFF"[..], &(length + 12).to_le_bytes(), b"WEBPVP8L", &length.to_le_bytes(), &data].concat()
}

fn decode(groups: u32) -> Result<Vec<Vec<f32>>> {
    patches(&by_area(1024, 4096), &Image::new("tables.webp", webp(groups))?)
}

#[test]
fn a_webp_is_stopped_when_its_tables_pass_the_limit() {
    assert!(decode(1000).unwrap() == decode(1).unwrap());
    let refusal = decode(65_536).unwrap_err().to_string();
    assert!(refusal.starts_with("tables.webp: the image takes too much memory"), "{refusal}");
}
