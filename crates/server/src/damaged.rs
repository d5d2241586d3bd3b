//! The images whose headers were sound and whose pixels were not.
//!
//! A client sends each image again with every later request. Once its fault is known, an image can be left out of those,
//! so that one screenshot that was cut short does not end a conversation.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};

use tare_engine::Image;

/// So many of the latest are remembered.
const KEPT_IMAGES: usize = 256;

/// Each image's hash, and its fault.
#[derive(Default)]
pub struct DamagedImages(Mutex<VecDeque<(u128, String)>>);

impl DamagedImages {
    pub fn add(&self, hash: u128, fault: String) {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if known.len() == KEPT_IMAGES {
            known.pop_front();
        }
        known.push_back((hash, fault));
    }

    pub fn fault_of(&self, image: &Image) -> Option<String> {
        let known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        known.iter().find(|(hash, _)| *hash == image.hash()).map(|(_, fault)| fault.clone())
    }
}
