//! Reads a request body in one pass, without building a tree of it.
//!
//! Only broken JSON is an error. A field of the wrong type is passed over, because the engine's own
//! message about it is the one that the client should see.

use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType, Peek};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::pieces::{Feature, Prompt, PromptBuilder, mix};
use super::{Request, Route};

/// Far above any tool schema, and far below what the stack allows.
pub const MAX_DEPTH: usize = 128;
/// OpenAI's API takes 2,048 inputs and vLLM 1,024 prompts.
pub const MAX_PROMPTS: usize = 65_536;
/// vLLM's limit; it keeps sums of tokens far from overflow.
const MAX_N: u32 = 16_384;
/// The bytes of body that pay for one copy of one piece.
const BYTES_A_COPY: usize = 4;
const BOM: &[u8] = b"\xEF\xBB\xBF";

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReadError {
    #[error("The request body is empty. Send a JSON object.")]
    Empty,
    #[error("The request body must be a JSON object.")]
    NotAnObject,
    #[error("The request body is not valid JSON: {cause} at byte {at}.")]
    Broken { cause: JiterErrorType, at: usize },
    #[error("The request body is nested more than {MAX_DEPTH} levels deep.")]
    TooDeep,
    #[error("The request holds more than {MAX_PROMPTS} prompts. Split it.")]
    TooManyPrompts,
}

impl From<JiterError> for ReadError {
    fn from(error: JiterError) -> Self {
        Self::Broken { cause: error.error_type, at: error.index }
    }
}

type Result<T = ()> = std::result::Result<T, ReadError>;

pub fn read_request(route: Route, body: &[u8]) -> Result<Request> {
    use JsonErrorType::{LoneLeadingSurrogateInHexEscape, UnexpectedEndOfHexEscape};
    match Reader::new(body).request(route) {
        // JavaScript clients cut strings through an emoji, and the engines' parsers accept the half.
        Err(ReadError::Broken {
            cause: JiterErrorType::JsonError(LoneLeadingSurrogateInHexEscape | UnexpectedEndOfHexEscape),
            ..
        }) => Reader::new(&without_surrogates(body)).request(route),
        result => result,
    }
}

/// A copy of the same length in which each lone `\uDxxx` has become `\uExxx`. All else must stay, or one
/// cut emoji would change the prefix of the whole conversation before it.
fn without_surrogates(body: &[u8]) -> Vec<u8> {
    let half = |at: usize| match body.get(at..at + 4) {
        Some([b'\\', b'u', b'd' | b'D', digit]) => char::from(*digit).to_digit(16),
        _ => None,
    };
    let (mut copy, mut next) = (body.to_vec(), 0);
    for at in memchr::memchr_iter(b'\\', body) {
        if at < next {
            continue;
        }
        next = at + 2;
        match (half(at), half(at + 6)) {
            (Some(0x8..0xC), Some(0xC..)) => next = at + 8,
            (Some(0x8..), _) => copy[at + 2] = b'e',
            _ => {}
        }
    }
    copy
}

struct Reader<'a> {
    json: Jiter<'a>,
    /// The length of a byte order mark, which the engines accept.
    offset: usize,
    blank: bool,
    depth: usize,
}

#[derive(Default)]
struct Limits {
    n: Option<u32>,
    max_completion_tokens: Option<u32>,
    max_output_tokens: Option<u32>,
    max_tokens: Option<u32>,
    max_new_tokens: Option<u32>,
    n_predict: Option<u32>,
    least: Option<u32>,
    ignore_eos: bool,
}

impl Limits {
    /// The route's own spelling wins, since an engine may well ignore the others.
    fn output(&self, route: Route) -> Option<u32> {
        let own = match route {
            Route::Chat => self.max_completion_tokens.or(self.max_tokens),
            Route::Responses => self.max_output_tokens,
            Route::Generate => self.max_new_tokens,
            _ => self.max_tokens,
        };
        own.or(self.max_completion_tokens)
            .or(self.max_output_tokens)
            .or(self.max_tokens)
            .or(self.max_new_tokens)
            .or(self.n_predict)
    }
}

/// A key, copied so that the parser can move on. Keys that matter are all shorter than this.
struct Key {
    bytes: [u8; 32],
    len: usize,
}

impl Key {
    fn new(key: &str) -> Self {
        let (mut bytes, len) = ([0; 32], key.len().min(32));
        bytes[..len].copy_from_slice(&key.as_bytes()[..len]);
        Self { bytes, len }
    }
}

impl<'a> Reader<'a> {
    fn new(body: &'a [u8]) -> Self {
        let json = body.strip_prefix(BOM).unwrap_or(body);
        Self {
            json: Jiter::new(json).with_allow_inf_nan(),
            offset: body.len() - json.len(),
            blank: json.trim_ascii_start().is_empty(),
            depth: 0,
        }
    }

    fn request(mut self, route: Route) -> Result<Request> {
        if self.blank {
            return Err(ReadError::Empty);
        }
        let peek = self.json.peek()?;
        if peek != Peek::Object {
            self.skip(peek)?;
            return Err(ReadError::NotAnObject);
        }
        let mut request = Request { route, n: 1, ..Request::default() };
        let chat = matches!(route, Route::Chat | Route::Responses | Route::Messages);
        // Templates put these before the messages, whatever their order in the body.
        let (mut system, mut tools) = (PromptBuilder::new(), PromptBuilder::new());
        let (mut namespace, mut limits) = (0u64, Limits::default());
        self.object(|this, key, peek| {
            match key {
                b"model" => request.model = this.string(peek)?,
                b"stream" => request.stream = this.flag(peek)?,
                b"sampling_params" if route == Route::Generate && peek == Peek::Object => {
                    this.object(|this, key, peek| this.limit(key, peek, &mut limits))?;
                }
                b"truncate_prompt_tokens" => {
                    request.truncate = this.count(peek)?.or((peek != Peek::Null).then_some(u32::MAX));
                }
                b"previous_response_id" if route == Route::Responses => {
                    request.previous_response = this.string(peek)?;
                }
                b"prompt" if route == Route::Completions => request.prompts = this.prompts(peek)?,
                b"input" if route == Route::Embeddings => request.prompts = this.prompts(peek)?,
                b"text" | b"input_ids" if route == Route::Generate && peek != Peek::Null => {
                    request.prompts = this.prompts(peek)?;
                }
                b"query" if route == Route::Rerank => this.content(peek, &mut system)?,
                b"documents" if route == Route::Rerank => request.prompts = this.prompts(peek)?,
                b"prompt" | b"input" | b"inputs" | b"text" if route == Route::Other => {
                    request.prompts = this.prompts(peek)?;
                }
                b"input" if route == Route::Responses => request.prompts = vec![this.messages(peek)?],
                b"messages" if route != Route::Completions => request.prompts = vec![this.messages(peek)?],
                b"system" | b"instructions" if chat && peek != Peek::Null => {
                    this.message(peek, &mut system)?
                }
                b"tools" | b"functions" | b"documents" if chat => this.spell(peek, &mut tools)?,
                b"cache_salt"
                | b"extra_key"
                | b"lora_path"
                | b"lora"
                | b"chat_template"
                | b"chat_template_kwargs"
                | b"reasoning_effort"
                | b"add_special_tokens"
                    if peek != Peek::Null =>
                {
                    // A sum, so that the order of the keys does not matter.
                    namespace = namespace.wrapping_add(this.digest(peek, xxh3_64_with_seed(key, 0))?);
                }
                _ => this.limit(key, peek, &mut limits)?,
            }
            Ok(())
        })?;
        self.json.finish()?;

        request.n = limits.n.unwrap_or(1).clamp(1, MAX_N);
        request.max_tokens = limits.output(route).or((route == Route::Generate).then_some(128));
        request.min_tokens = if limits.ignore_eos { u32::MAX } else { limits.least.unwrap_or(0) };
        if matches!(route, Route::Rerank | Route::Other) {
            // How the engine cuts or joins these texts is not known, so their length is for it to judge.
            request.truncate.get_or_insert(u32::MAX);
        }
        if !route.generates() {
            (request.max_tokens, request.n, request.stream) = (Some(0), 1, false);
        }
        let (mut head, system) = (tools.finish(), system.finish());
        head.hashes.extend(system.hashes);
        head.counts.extend(system.counts);
        let mut seed = mix(namespace, u64::from(chat));
        for name in [&request.model, &request.previous_response] {
            seed = xxh3_64_with_seed(name.as_deref().unwrap_or("").as_bytes(), seed);
        }
        if request.prompts.is_empty() {
            request.prompts.push(Prompt::default());
        }
        // A long query copied before each of many documents would take the square of the body's size. Past
        // this many copies, a prompt is priced as if the head were cached, as by then it is.
        let copies = (self.json.current_index() / BYTES_A_COPY / head.hashes.len().max(1)).max(1);
        let after_head = head.hashes.iter().fold(mix(seed, 0), |chain, &hash| mix(chain, hash));
        for (at, prompt) in request.prompts.iter_mut().enumerate() {
            if at < copies || head.hashes.is_empty() {
                prompt.seal(&head, seed);
            } else {
                prompt.seal(&Prompt::default(), after_head);
            }
            if let Some(first) = prompt.counts.first_mut().filter(|_| chat) {
                first[Feature::Chats as usize] = 1;
                prompt.totals[Feature::Chats as usize] = 1;
            }
        }
        Ok(request)
    }

    /// Reads a field that bounds the output, and skips any other.
    fn limit(&mut self, key: &[u8], peek: Peek, limits: &mut Limits) -> Result {
        match key {
            b"ignore_eos" => limits.ignore_eos = self.flag(peek)?,
            b"n" => limits.n = self.count(peek)?,
            b"max_completion_tokens" => limits.max_completion_tokens = self.count(peek)?,
            b"max_output_tokens" => limits.max_output_tokens = self.count(peek)?,
            b"max_tokens" => limits.max_tokens = self.count(peek)?,
            b"max_new_tokens" => limits.max_new_tokens = self.count(peek)?,
            b"n_predict" => limits.n_predict = self.count(peek)?,
            b"min_tokens" | b"min_new_tokens" => limits.least = self.count(peek)?,
            _ => self.skip(peek)?,
        }
        Ok(())
    }

    /// A string, strings, token ids, or lists of token ids.
    fn prompts(&mut self, peek: Peek) -> Result<Vec<Prompt>> {
        if peek != Peek::Array {
            return Ok(vec![self.prompt(peek)?]);
        }
        let (mut prompts, mut ids) = (Vec::new(), PromptBuilder::new());
        self.array(|this, peek| {
            if peek.is_num() {
                return this.token_id(peek, &mut ids);
            }
            if prompts.len() == MAX_PROMPTS {
                return Err(ReadError::TooManyPrompts);
            }
            prompts.push(this.prompt(peek)?);
            Ok(())
        })?;
        Ok(if prompts.is_empty() { vec![ids.finish()] } else { prompts })
    }

    fn prompt(&mut self, peek: Peek) -> Result<Prompt> {
        let (mut cutter, start) = (PromptBuilder::new(), self.json.current_index());
        match peek {
            Peek::Array => self.array(|this, peek| this.token_id(peek, &mut cutter))?,
            _ => self.content(peek, &mut cutter)?,
        }
        let span = self.offset + start..self.offset + self.json.current_index();
        Ok(Prompt { span: (peek == Peek::String).then_some(span), ..cutter.finish() })
    }

    fn token_id(&mut self, peek: Peek, cutter: &mut PromptBuilder) -> Result {
        cutter.token_id(self.count(peek)?.unwrap_or(0));
        Ok(())
    }

    fn messages(&mut self, peek: Peek) -> Result<Prompt> {
        let mut cutter = PromptBuilder::new();
        match peek {
            Peek::Array => self.array(|this, peek| this.message(peek, &mut cutter))?,
            _ => self.message(peek, &mut cutter)?,
        }
        Ok(cutter.finish())
    }

    fn message(&mut self, peek: Peek, cutter: &mut PromptBuilder) -> Result {
        let (start, mut role) = (cutter.position(), 0);
        match peek {
            Peek::Object => role = self.item(cutter)?,
            _ => self.content(peek, cutter)?,
        }
        cutter.end_message(start, role);
        Ok(())
    }

    /// Text, or parts that hold text and media.
    fn content(&mut self, peek: Peek, cutter: &mut PromptBuilder) -> Result {
        match peek {
            Peek::String => cutter.text(self.json.known_str()?.as_bytes()),
            Peek::Array => self.array(|this, peek| this.content(peek, cutter))?,
            Peek::Object => _ = self.item(cutter)?,
            _ => self.skip(peek)?,
        }
        Ok(())
    }

    /// A message or a content part, in any of the three chat APIs. Returns the hash of its role.
    fn item(&mut self, cutter: &mut PromptBuilder) -> Result<u64> {
        let mut role = 0;
        self.object(|this, key, peek| {
            match key {
                _ if peek == Peek::Null => this.skip(peek)?,
                b"role" => role = this.digest(peek, 0)?,
                b"content" | b"text" | b"output" => this.content(peek, cutter)?,
                b"image_url" | b"image" | b"image_embeds" | b"video_url" | b"audio_url" | b"input_audio"
                | b"audio" | b"audio_embeds" | b"file" | b"file_data" | b"file_id" | b"source" => {
                    cutter.media(this.digest(peek, 0)?);
                }
                // Never rendered. Clients move `cache_control` from turn to turn.
                b"type" | b"cache_control" | b"signature" | b"encrypted_content" | b"annotations" | b"id"
                | b"status" | b"detail" => this.skip(peek)?,
                _ => this.spell(peek, cutter)?,
            }
            Ok(())
        })?;
        Ok(role)
    }

    /// Adds a value as a template prints it, which is roughly as JSON, however the client spaced it.
    fn spell(&mut self, peek: Peek, cutter: &mut PromptBuilder) -> Result {
        match peek {
            Peek::Null => self.skip(peek)?,
            Peek::Array => self.array(|this, peek| this.spell(peek, cutter))?,
            Peek::Object => self.object(|this, key, peek| {
                if key == b"cache_control" {
                    return this.skip(peek);
                }
                cutter.text(key);
                cutter.text(b"\": ");
                this.spell(peek, cutter)
            })?,
            _ => {
                cutter.text(self.scalar(peek)?);
                cutter.text(b"\", ");
            }
        }
        Ok(())
    }

    fn digest(&mut self, peek: Peek, mut hash: u64) -> Result<u64> {
        match peek {
            Peek::Array => self.array(|this, peek| this.digest(peek, hash).map(|next| hash = next))?,
            Peek::Object => self.object(|this, key, peek| {
                this.digest(peek, xxh3_64_with_seed(key, hash)).map(|next| hash = next)
            })?,
            _ => hash = xxh3_64_with_seed(self.scalar(peek)?, hash),
        }
        Ok(hash)
    }

    fn skip(&mut self, peek: Peek) -> Result {
        match peek {
            Peek::Array => self.array(Self::skip),
            Peek::Object => self.object(|this, _, peek| this.skip(peek)),
            _ => self.scalar(peek).map(drop),
        }
    }

    /// A string's decoded text, or any other scalar as it was written.
    fn scalar(&mut self, peek: Peek) -> Result<&[u8]> {
        if peek == Peek::String {
            return Ok(self.json.known_str()?.as_bytes());
        }
        let start = self.json.current_index();
        self.json.known_skip(peek)?;
        Ok(self.json.slice_to_current(start))
    }

    fn string(&mut self, peek: Peek) -> Result<Option<String>> {
        if peek != Peek::String {
            return self.skip(peek).map(|()| None);
        }
        Ok(Some(self.json.known_str()?).filter(|text| !text.is_empty()).map(str::to_owned))
    }

    fn flag(&mut self, peek: Peek) -> Result<bool> {
        self.skip(peek).map(|()| peek == Peek::True)
    }

    /// A number that is not negative. The engines take `64.0` and `"64"` too.
    fn count(&mut self, peek: Peek) -> Result<Option<u32>> {
        if matches!(peek, Peek::Array | Peek::Object) {
            return self.skip(peek).map(|()| None);
        }
        let number = str::from_utf8(self.scalar(peek)?).ok().and_then(|text| text.parse::<f64>().ok());
        Ok(number.filter(|&number| number >= 0.0).map(|number| number as u32))
    }

    fn array(&mut self, mut each: impl FnMut(&mut Self, Peek) -> Result) -> Result {
        self.descend()?;
        let mut next = self.json.known_array()?;
        while let Some(peek) = next {
            each(self, peek)?;
            next = self.json.array_step()?;
        }
        self.depth -= 1;
        Ok(())
    }

    fn object(&mut self, mut each: impl FnMut(&mut Self, &[u8], Peek) -> Result) -> Result {
        self.descend()?;
        let mut next = self.json.known_object()?.map(Key::new);
        while let Some(key) = next {
            let peek = self.json.peek()?;
            each(self, &key.bytes[..key.len], peek)?;
            next = self.json.next_key()?.map(Key::new);
        }
        self.depth -= 1;
        Ok(())
    }

    fn descend(&mut self) -> Result {
        self.depth += 1;
        if self.depth > MAX_DEPTH { Err(ReadError::TooDeep) } else { Ok(()) }
    }
}
