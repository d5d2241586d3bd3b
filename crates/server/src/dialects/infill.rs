//! `POST /infill`: llama.cpp's route for editors.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Extension;
use axum::extract::{Request, State};
use axum::response::Response;
use serde_json::{Value, json};
use tare_text::Piece;

use crate::app::App;
use crate::job::{Ending, Progress};
use crate::refusal::{Refusal, Result};
use crate::registry::catalog::Need;
use crate::request::answer;
use crate::request::asked::{self, Asked, Manner, Subject};
use crate::request::chosen::{self, Chosen};
use crate::request::fields::Fields;
use crate::request::fim::{File, Fim};
use crate::request::json_text::Body;
use crate::request::prompts::Prompts;
use crate::request::sampling::OwnNames;
use crate::request::work::Work;
use crate::response::non_streaming;
use crate::response::record::Record;
use crate::response::run::Run;
use crate::response::stream::{self, Dialect, Frames};

/// The most paths in `response_fields`, and the bytes of one. The response has no more, and none longer.
const PATHS: usize = 64;
const PATH_BYTES: usize = 64;

struct Infill {
    /// The parts of the response to send, such as `timings/prompt_n`. All of it, if there are none.
    paths: Vec<String>,
    started: Instant,
    first_token: Option<Instant>,
}

pub async fn respond(
    State(app): State<Arc<App>>,
    Extension(record): Extension<Arc<Record>>,
    request: Request,
) -> Result<Response> {
    let ((work, paths), in_flight) = chosen::read(&app, request, Need::Text, read).await?;
    let infill = Infill { paths, started: Instant::now(), first_token: None };
    let run = Run::start(app, work, record, in_flight)?;
    if run.work.stream { Ok(stream::respond(run, infill)) } else { infill.whole(run).await }
}

fn read(app: &App, model: &Chosen, body: Body) -> Result<(Work, Vec<String>)> {
    let mut fields = asked::fields_of(body.fields);
    let fim = Fim::of(model, "model")?;
    let file =
        |mut file: Fields| Ok(File { name: file.take("filename")?.unwrap_or_default(), text: file.need("text")? });
    let files = fields.objects("input_extra")?.into_iter().map(file).collect::<Result<Vec<_>>>()?;
    let prefix = fields.need("input_prefix")?;
    let suffix: String = fields.need("input_suffix")?;
    let middle = match body.prompts {
        Some(Prompts::Text(start_of_middle)) => start_of_middle,
        Some(_) => return Err(Refusal::invalid("prompt", "must be a text")),
        None => String::new(),
    };
    let mut manner = Manner::read_one(&mut fields, app, model, OwnNames::default())?;
    manner.read_for_texts(&mut fields)?;
    let with_start = fields.take("add_special_tokens")?.unwrap_or(true);
    let input = fim.with_files(files, prefix, &suffix, middle).read(model, with_start, "prompt")?;
    manner.rules.stop_tokens.extend(fim.stop_tokens);
    fields.only("suffix", &[json!("")])?;
    fields.only("echo", &[json!(false)])?;
    // A request goes where most of its prompt is. llama.cpp does not act on the second either.
    for unused in ["id_slot", "t_max_prompt_ms"] {
        fields.value(unused);
    }
    let paths: Vec<String> = fields.take("response_fields")?.unwrap_or_default();
    if paths.len() > PATHS || paths.iter().any(|path| path.len() > PATH_BYTES) {
        return Err(Refusal::invalid("response_fields", format!("must be up to {PATHS} paths of {PATH_BYTES} bytes")));
    }
    let answer = answer::read(&mut fields, None, &app.journal)?;
    fields.finish(&app.journal);
    let mut work = Work::new(app, Asked { manner, subject: Subject::Texts(vec![input]), answer })?;
    work.lease.grow(paths.len() * (size_of::<String>() + PATH_BYTES))?;
    Ok((work, paths))
}

impl Infill {
    async fn whole(mut self, mut run: Run) -> Result<Response> {
        let mut content = String::new();
        loop {
            let progress = run.next().await?;
            let text = self.text(progress.pieces);
            // It has room to grow.
            run.work.lease.grow(2 * text.len())?;
            content += &text;
            if let Some(ending) = &progress.ending {
                let response = self.finished(&run, content, ending);
                return non_streaming::leased(&run.app.buffers, run.work.lease.bytes(), &response)
                    .map(non_streaming::response);
            }
        }
    }

    /// What a token has added.
    fn text(&mut self, pieces: Vec<Piece>) -> String {
        self.first_token.get_or_insert_with(Instant::now);
        pieces.into_iter().map(|(Piece::Text(text) | Piece::Call(text) | Piece::Arguments(text))| text).collect()
    }

    fn finished(&self, run: &Run, content: String, ending: &Ending) -> Value {
        let prompt_tokens = run.prompt(0).len();
        let stopping_word = ending.stop_string.map(|index| &run.work.request.stop[index]);
        let stop_type = match stopping_word {
            _ if ending.is_cut_short() => "limit",
            Some(_) => "word",
            None => "eos",
        };
        let first_token = self.first_token.unwrap_or(self.started);
        let mut timings = json!({"cache_n": ending.cached_tokens});
        add_pace(&mut timings, "prompt", prompt_tokens - ending.cached_tokens, first_token - self.started);
        add_pace(&mut timings, "predicted", ending.completion_tokens, first_token.elapsed());
        let mut response = json!({
            "content": null, "model": run.model().id, "stop": true, "stop_type": stop_type,
            "stopping_word": stopping_word.map_or("", String::as_str), "truncated": false,
            "tokens_evaluated": prompt_tokens, "tokens_predicted": ending.completion_tokens,
            "tokens_cached": ending.cached_tokens, "timings": timings,
        });
        response["content"] = content.into();
        if self.paths.is_empty() {
            return response;
        }
        let part = |path: &String| Some((path.clone(), response.pointer_mut(&format!("/{path}"))?.take()));
        self.paths.iter().filter_map(part).filter(|(_, value)| !value.is_null()).collect()
    }
}

/// A rate over nothing is 0, since llama.vim cannot print a null.
fn add_pace(timings: &mut Value, stage: &str, tokens: usize, time: Duration) {
    let ratio = |above: f64, below: f64| if below > 0.0 { above / below } else { 0.0 };
    let milliseconds = 1000.0 * time.as_secs_f64();
    timings[format!("{stage}_n")] = tokens.into();
    timings[format!("{stage}_ms")] = milliseconds.into();
    timings[format!("{stage}_per_token_ms")] = ratio(milliseconds, tokens as f64).into();
    timings[format!("{stage}_per_second")] = ratio(tokens as f64, time.as_secs_f64()).into();
}

impl Dialect for Infill {
    fn advance(&mut self, run: &mut Run, progress: Progress, frames: &mut Frames) -> Result<()> {
        let text = self.text(progress.pieces);
        if !text.is_empty() {
            frames.data(&json!({"content": text, "stop": false}));
        }
        if let Some(ending) = &progress.ending {
            frames.data(&self.finished(run, String::new(), ending));
        }
        Ok(())
    }

    fn fail(&mut self, refusal: &Refusal, frames: &mut Frames) {
        frames.data(&refusal.body());
    }
}
