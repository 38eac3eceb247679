//! Takes a request to the server in use, and on to the next where that cannot repeat a write.

use std::pin::pin;
use std::time::Duration;

use futures::{Stream, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper::{Method, Request, Response, StatusCode, Uri};
use kube::client::Body;
use tokio::time::timeout;
use tower::{BoxError, ServiceExt};

use super::Choice;
use crate::transport::{Transport, never_sent};

/// A server that is shutting down still answers the writes that it has taken.
const LAST_ANSWER: Duration = Duration::from_millis(500);

type Chunk = Result<Frame<Bytes>, BoxError>;

#[derive(Debug, thiserror::Error)]
#[error("moved to another API server before this one had answered")]
struct Abandoned;

pub async fn send(
    transport: Transport,
    mut choice: Choice,
    request: Request<Bytes>,
) -> Result<Response<StreamBody<impl Stream<Item = Chunk>>>, BoxError> {
    let (head, body) = request.into_parts();
    let (is_read, is_watch) = (head.method == Method::GET, is_watch(&head.uri));
    loop {
        let request = Request::from_parts(head.clone(), Body::from(body.clone()));
        let mut sent = pin!(transport.to(&choice.current()).oneshot(request));
        // A copy, so that the original still knows of a move that this one has seen.
        let mut during = choice.clone();
        let answer = tokio::select! {
            answer = &mut sent => answer,
            () = during.moved() => match is_read {
                true => continue,
                false => timeout(LAST_ANSWER, sent).await.map_err(|_| Abandoned)?,
            },
        };
        let (failed, may_repeat) = match &answer {
            Ok(response) => (is_distress(response.status()), is_read),
            Err(error) => (true, is_read || never_sent(error)),
        };
        if failed && !may_repeat {
            drop(choice.doubt());
        } else if failed && choice.moves_after_check().await {
            continue;
        }
        return Ok(answer?.map(|body| StreamBody::new(until_moved(body, choice, is_watch))));
    }
}

fn is_watch(uri: &Uri) -> bool {
    let mut parameters = uri.query().unwrap_or_default().split('&');
    parameters.any(|parameter| parameter == "watch=true")
}

/// A server that is shutting down may turn requests away with 429.
fn is_distress(status: StatusCode) -> bool {
    status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS
}

/// A move ends a watch as a server would, so its reader resumes from the last version that it saw,
/// with no list and no error.
fn until_moved(body: Incoming, choice: Choice, is_watch: bool) -> impl Stream<Item = Chunk> {
    stream::try_unfold((body, choice), move |(mut body, mut choice)| async move {
        let frame = match is_watch {
            true => next_of_watch(&mut body, &mut choice).await?,
            false => next_of_answer(&mut body, choice.clone()).await?,
        };
        Ok(frame.map(|frame| (frame, (body, choice))))
    })
}

async fn next_of_watch(
    body: &mut Incoming,
    choice: &mut Choice,
) -> Result<Option<Frame<Bytes>>, BoxError> {
    let frame = tokio::select! {
        biased;
        () = choice.moved() => return Ok(None),
        frame = body.frame() => frame.transpose(),
    };
    match frame {
        Err(_) if choice.moves_after_check().await => Ok(None),
        frame => Ok(frame?),
    }
}

/// An answer that is still arriving is read to its end.
async fn next_of_answer(
    body: &mut Incoming,
    mut choice: Choice,
) -> Result<Option<Frame<Bytes>>, BoxError> {
    let frame = tokio::select! {
        frame = body.frame() => frame,
        () = choice.moved() => timeout(LAST_ANSWER, body.frame()).await.map_err(|_| Abandoned)?,
    };
    Ok(frame.transpose()?)
}
