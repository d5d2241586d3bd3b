//! Tells from its first bytes what a file is, including the things that get mistaken for a model.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Gguf,
    Safetensors,
    Json,
}

/// The error says what the file is instead.
pub(crate) fn sniff(start: &[u8]) -> Result<Content, &'static str> {
    let text = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(start).trim_ascii_start();
    let cause = match start {
        [b'G', b'G', b'U', b'F', ..] => return Ok(Content::Gguf),
        // A little-endian header length, then the header's JSON.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => return Ok(Content::Safetensors),
        _ if text.starts_with(b"{") => return Ok(Content::Json),
        [] => "the file is empty, as after an incomplete download",
        _ if text.starts_with(b"version https://git-lfs") => {
            "this is a Git LFS pointer, not the file itself; run `git lfs pull`"
        }
        _ if text.starts_with(b"<") => {
            "this is an HTML page, not a model; download the raw file (`/resolve/`, not `/blob/`)"
        }
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => "this is UTF-16 text; save it as UTF-8",
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => {
            "this is a zip archive or a PyTorch pickle; tare reads GGUF and safetensors"
        }
        [b'l', b'm', b'g', b'g', ..] | [b't', b'j', b'g', b'g', ..] | [b'f', b'm', b'g', b'g', ..] => {
            "this is a GGML file, the format before GGUF; get a GGUF of the model"
        }
        _ if start.iter().take(64).all(|&byte| byte == 0) => "the file starts with zeros, as in an incomplete download",
        _ => "not a GGUF, a safetensors file or a JSON config",
    };
    Err(cause)
}
