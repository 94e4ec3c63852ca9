//! Stripe's meter events on loopback, with its limits. Breaking one fails the test.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::{Json, Router};
use serde_json::{Value, json};
use weir_engine::money;

pub const KEY: &str = "rk_fake_sesame";
pub const SANDBOX_KEY: &str = "rk_test_sesame";
const FIELDS: [&str; 5] =
    ["event_name", "identifier", "payload[stripe_customer_id]", "payload[value]", "timestamp"];
const DAY: i64 = 86_400;

/// What happens to a request instead of its answer.
#[derive(Clone, Copy, PartialEq)]
pub enum Mishap {
    None,
    Refuses(u16),
    TakesAndFails,
    TakesAndHangs,
    Hangs,
}

#[derive(Clone)]
pub struct Request {
    pub headers: HeaderMap,
    pub fields: BTreeMap<String, String>,
    at: Instant,
}

#[derive(Default)]
pub struct Books {
    pub requests: Vec<Request>,
    pub taken: Vec<Request>,
    /// Clear it to let 24 hours pass.
    pub identifiers: HashSet<String>,
    pub script: VecDeque<Mishap>,
    in_flight: HashSet<(String, String)>,
    broken: Vec<&'static str>,
}

pub struct FakeStripe {
    pub url: String,
    books: Arc<Mutex<Books>>,
    _runtime: tokio::runtime::Runtime,
}

impl FakeStripe {
    pub fn start() -> Self {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let (url, books) =
            (format!("http://{}", listener.local_addr().unwrap()), Arc::<Mutex<Books>>::default());
        let routes = Router::new()
            .route("/v1/billing/meter_events", axum::routing::post(create))
            .route("/v1/billing/meters", axum::routing::get(list));
        runtime.spawn(axum::serve(listener, routes.with_state(Arc::clone(&books))).into_future());
        Self { url, books, _runtime: runtime }
    }

    pub fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap()
    }

    /// `EVENT CUSTOMER SUM` for each meter and customer.
    #[track_caller]
    pub fn totals(&self) -> Vec<String> {
        let (books, mut totals) = (self.books(), BTreeMap::<String, i128>::new());
        assert_eq!(books.broken, [""; 0]);
        for Request { fields, .. } in &books.taken {
            let meter = format!("{} {}", fields["event_name"], fields["payload[stripe_customer_id]"]);
            *totals.entry(meter).or_default() += money::parse(&fields["payload[value]"]).unwrap();
        }
        totals.iter().map(|(meter, sum)| format!("{meter} {}", money::format(*sum, money::SCALE))).collect()
    }

    pub fn values(&self) -> Vec<String> {
        self.books().taken.iter().map(|request| request.fields["payload[value]"].clone()).collect()
    }
}

impl Books {
    fn broken_limit(&self, Request { fields, headers, at }: &Request) -> Option<&'static str> {
        if !fields.keys().eq(FIELDS) {
            return Some("other fields");
        }
        let (value, now) = (&fields["payload[value]"], chrono::Utc::now().timestamp());
        let digits = value.replace(['-', '.'], "");
        let is_sandbox = headers["authorization"].to_str().unwrap().ends_with(SANDBOX_KEY);
        let recent = self.requests.iter().filter(|earlier| *at - earlier.at < Duration::from_secs(1)).count();
        let is_timely = |time| (now - 35 * DAY..=now + 300).contains(&time);
        let limits = [
            (fields["event_name"].len().max(fields["identifier"].len()) <= 100, "a name over 100 characters"),
            (fields["timestamp"].parse().is_ok_and(is_timely), "a time out of range"),
            (digits.bytes().all(|digit| digit.is_ascii_digit()), "a value that is no number"),
            (digits.trim_matches('0').len() <= 15, "over 15 significant digits"),
            (recent < if is_sandbox { 25 } else { 1000 }, "too many requests in a second"),
            (!self.in_flight.contains(&lane(fields)), "two requests at once for a customer and meter"),
        ];
        limits.into_iter().find(|(holds, _)| !holds).map(|(_, limit)| limit)
    }
}

fn lane(fields: &BTreeMap<String, String>) -> (String, String) {
    (fields["event_name"].clone(), fields["payload[stripe_customer_id]"].clone())
}

fn refusal(status: u16, message: &str) -> (StatusCode, Json<Value>) {
    let error = json!({"error": {"type": "invalid_request_error", "message": message}});
    (StatusCode::from_u16(status).unwrap(), Json(error))
}

fn stranger(headers: &HeaderMap) -> Option<(StatusCode, Json<Value>)> {
    let key = headers["authorization"].to_str().unwrap().trim_start_matches("Bearer ");
    (![KEY, SANDBOX_KEY].contains(&key)).then(|| refusal(401, &format!("Invalid API Key provided: {key}")))
}

async fn list(headers: HeaderMap) -> (StatusCode, Json<Value>) {
    stranger(&headers).unwrap_or((StatusCode::OK, Json(json!({"object": "list", "data": []}))))
}

async fn create(
    State(books): State<Arc<Mutex<Books>>>,
    headers: HeaderMap,
    body: String,
) -> (StatusCode, Json<Value>) {
    if let Some(refusal) = stranger(&headers) {
        return refusal;
    }
    let fields: BTreeMap<String, String> = form_urlencoded::parse(body.as_bytes()).into_owned().collect();
    let request = Request { headers, fields: fields.clone(), at: Instant::now() };
    {
        let mut books = books.lock().unwrap();
        if let Some(limit) = books.broken_limit(&request) {
            books.broken.push(limit);
            return refusal(400, limit);
        }
        books.requests.push(request.clone());
        books.in_flight.insert(lane(&fields));
    }
    // Long enough for a second request to overlap. A task of its own outlives a client that is killed.
    let work = tokio::spawn(async move {
        tokio::time::sleep(Duration::from_millis(10)).await;
        let mut books = books.lock().unwrap();
        books.in_flight.remove(&lane(&request.fields));
        let mishap = books.script.pop_front().unwrap_or(Mishap::None);
        let is_taken = !matches!(mishap, Mishap::Refuses(_) | Mishap::Hangs)
            && books.identifiers.insert(request.fields["identifier"].clone());
        books.taken.extend(is_taken.then_some(request));
        (mishap, is_taken)
    });
    match work.await.unwrap() {
        (Mishap::Refuses(status), _) => refusal(status, "Not this one."),
        (Mishap::TakesAndFails, _) => refusal(500, "Something went wrong."),
        (Mishap::TakesAndHangs | Mishap::Hangs, _) => std::future::pending().await,
        (Mishap::None, false) => {
            refusal(400, &format!("An event already exists with identifier {}.", fields["identifier"]))
        }
        (Mishap::None, true) => (
            StatusCode::OK,
            Json(json!({"object": "billing.meter_event", "identifier": fields["identifier"]})),
        ),
    }
}
