//! Decides how many tokens each image of a prompt becomes, and writes the control tokens around them.

use std::hash::{DefaultHasher, Hash, Hasher};

use tare_formats::Spec;
use tare_models::Tower;

use crate::error::{Error, Result};
use crate::template::rendered::{Framed, Rendered};

pub(crate) struct Viewer {
    tower: Tower,
    /// Changes with the tower's settings and with its files.
    identity: u64,
    pub most_tokens: usize,
}

impl Viewer {
    /// The error says why the model cannot be shown images.
    pub fn of(model: &Spec, most_tokens: usize) -> std::result::Result<Self, String> {
        let spec = model.tower().map_err(|cause| cause.to_string())?;
        let tower = spec.description().and_then(|it| it.shape.tower.clone()).expect("it is a tower");
        let mut hasher = DefaultHasher::new();
        format!("{tower:?}").hash(&mut hasher);
        for facts in spec.defining_files().iter().filter_map(|path| path.metadata().ok()) {
            (facts.len(), facts.modified().ok()).hash(&mut hasher);
        }
        Ok(Self { tower, identity: hasher.finish(), most_tokens })
    }

    /// Puts each image's frame in the place of its marker. `id_of` knows the vocabulary's added tokens.
    pub fn frame(&self, rendered: &mut Rendered, id_of: impl Fn(&str) -> Option<u32>) -> Result<()> {
        let marker = self.tower.marker();
        let marked = rendered.control_tokens.iter().filter(|&place| &rendered.text[place.clone()] == marker).count();
        let given = rendered.image_keys.len();
        let id = match id_of(marker) {
            Some(id) if marked == given && rendered.images.len() == given => id,
            _ => return Err(Error::Template(format!("it wrote {marker} {marked} times for {given} images"))),
        };
        let cutting = &self.tower.cutting;
        let most_tokens = self.most_tokens.max(cutting.least_tokens());
        let layouts = Vec::from_iter(rendered.images.iter().map(|image| cutting.layout(image.size(), most_tokens)));

        let mut frames = layouts.iter().map(|&layout| self.tower.frame(layout));
        let mut text = String::with_capacity(rendered.text.len());
        let mut copied = 0;
        for place in std::mem::take(&mut rendered.control_tokens) {
            text += &rendered.text[copied..place.start];
            copied = place.end;
            let token = &rendered.text[place];
            let frame = if token == marker { frames.next() } else { None };
            for piece in frame.unwrap_or_else(|| vec![token.into()]) {
                if id_of(&piece).is_some() {
                    rendered.control_tokens.push(text.len()..text.len() + piece.len());
                }
                text += &piece;
            }
        }
        rendered.text = text + &rendered.text[copied..];
        rendered.framed = Some(Framed { marker: id, tower: self.identity, layouts });
        Ok(())
    }
}
