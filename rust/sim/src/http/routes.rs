//! Maps a request's method and path to its handler. Some routes exist in only one of the engines.

use std::rc::Rc;

use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::{Method, Request};
use serde_json::Value;

use super::body::{self, Response};
use super::error::ApiError;
use super::replica::Replica;
use super::request::Options;
use super::{info, messages, metrics, openai, responses};
use crate::config::EngineKind::{Sglang, Vllm};

const MAX_BODY_BYTES: usize = 128 << 20;

pub(super) async fn answer(replica: &Rc<Replica>, request: Request<Incoming>) -> Response {
    let (head, incoming) = request.into_parts();
    let path = head.uri.path();
    let mut stream = false;
    let outcome = match head.method {
        Method::GET | Method::HEAD => get(replica, path),
        Method::POST => {
            let rank = head.headers.get("x-data-parallel-rank").map(|value| value.as_bytes());
            async {
                let route = PostRoute::at(replica, path)?;
                let body = read_json(incoming).await?;
                stream = body["stream"] == true;
                route.run(replica, &body, Options::read(&replica.config, &body, rank)?).await
            }
            .await
        }
        _ => Err(ApiError::UnknownRoute),
    };
    outcome.unwrap_or_else(|error| error.into_response(&replica.config, stream))
}

fn get(replica: &Replica, path: &str) -> Result<Response, ApiError> {
    if let Some(id) = path.strip_prefix("/v1/responses/") {
        return responses::retrieve(replica, id);
    }
    let document = match (replica.config.engine, path) {
        (_, "/health") | (Sglang, "/ready" | "/health_generate") => return Ok(body::whole("text/plain", "")),
        (_, "/metrics") => {
            return Ok(body::whole("text/plain; version=0.0.4; charset=utf-8", metrics::render(replica)));
        }
        (_, "/v1/models") => info::models(replica),
        (Vllm, "/version") => info::version(),
        (Sglang, "/server_info" | "/get_server_info") => info::server_info(&replica.config),
        (Sglang, "/model_info" | "/get_model_info") => info::model_info(&replica.config),
        (Sglang, "/v1/loads") => info::loads(replica),
        _ => return Err(ApiError::UnknownRoute),
    };
    Ok(body::json(document.to_string()))
}

enum PostRoute {
    Completions,
    Chat,
    Embeddings,
    Responses,
    Messages,
    Tokenize,
}

impl PostRoute {
    fn at(replica: &Replica, path: &str) -> Result<Self, ApiError> {
        Ok(match (replica.config.engine, path) {
            (_, "/v1/completions") => Self::Completions,
            (_, "/v1/chat/completions") => Self::Chat,
            (_, "/v1/embeddings") => Self::Embeddings,
            (_, "/v1/responses") => Self::Responses,
            (_, "/v1/messages") => Self::Messages,
            (_, "/tokenize") | (Sglang, "/v1/tokenize") => Self::Tokenize,
            _ => return Err(ApiError::UnknownRoute),
        })
    }

    async fn run(self, replica: &Rc<Replica>, body: &Value, options: Options) -> Result<Response, ApiError> {
        match self {
            Self::Completions => openai::completions(replica, body, options).await,
            Self::Chat => openai::chat(replica, body, options).await,
            Self::Embeddings => openai::embeddings(replica, body, options).await,
            Self::Responses => responses::create(replica, body, options).await,
            Self::Messages => messages::create(replica, body, options).await,
            Self::Tokenize => Ok(body::json(info::tokenize(&replica.config, body)?.to_string())),
        }
    }
}

async fn read_json(incoming: Incoming) -> Result<Value, ApiError> {
    // The only other failure is a client that has left, and it reads no answer.
    let bytes =
        Limited::new(incoming, MAX_BODY_BYTES).collect().await.map_err(|_| ApiError::TooLarge)?.to_bytes();
    match serde_json::from_slice(&bytes) {
        Ok(body @ Value::Object(_)) => Ok(body),
        Ok(_) => Err(ApiError::invalid("body", "must be a JSON object")),
        Err(error) => Err(ApiError::invalid("body", format!("JSON decode error: {error}"))),
    }
}
