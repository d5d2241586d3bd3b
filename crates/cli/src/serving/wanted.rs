//! A model that the operator has named.

use anyhow::Result;
use tare_engine::Settings;
use tare_formats::Mix;
use tare_server::Defaults;

use crate::args::each_model::Apart;
use crate::args::flags::Flags;
use crate::model::{ModelArg, about};

pub struct Wanted {
    /// Its name in the API.
    pub id: String,
    pub model: ModelArg,
    /// The common ones, with its own YaRN.
    pub flags: Flags,
    pub settings: Settings,
    pub defaults: Defaults,
}

impl Wanted {
    /// Reads only the headers, so that what cannot run or fit is not downloaded. `quant` is for a model that has none of its own.
    pub fn read(name: &str, apart: Apart, quant: Option<Mix>, settings: Settings, defaults: Defaults) -> Result<Self> {
        let model = about(name, ModelArg::to_load(name, &apart.flags, apart.quant.or(quant)))?;
        about(name, model.spec.check_runs())?;
        Ok(Self { id: model.spec.name.clone(), model, flags: apart.flags, settings, defaults })
    }
}
