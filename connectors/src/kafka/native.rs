//! Two things that librdkafka offers and the `rdkafka` crate does not: topic ids, and messages in batches.

use std::ffi::{CStr, CString, c_char};
use std::marker::PhantomData;
use std::time::Duration;
use std::{ptr, slice};

use rdkafka::bindings as c;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::RDKafkaErrorCode as Code;

const BATCH: usize = 2048;

/// A pointer from librdkafka, with the function that frees it.
struct Owned<T>(*mut T, unsafe extern "C" fn(*mut T));

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: the pointer is ours alone, and was paired with its own destructor.
            unsafe { self.1(self.0) }
        }
    }
}

/// # Safety
/// `text` is null, or a C string that is alive during the call.
unsafe fn copied(text: *const c_char) -> String {
    if text.is_null() {
        String::new()
    } else {
        unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
    }
}

pub struct Description {
    /// A topic that is deleted and created again gets another. Brokers before 2.8 give all the same one.
    pub id: String,
    pub partitions: usize,
}

/// Asks for one topic's description. `goes_on` is asked several times a second whether to keep waiting.
pub fn describe<C: ConsumerContext>(
    consumer: &BaseConsumer<C>,
    topic: &str,
    patience: Duration,
    mut goes_on: impl FnMut() -> bool,
) -> Result<Description, Code> {
    let client = consumer.client().native_ptr();
    let name = CString::new(topic).map_err(|_| Code::InvalidTopic)?;
    // SAFETY: `consumer` outlives all that is made here. The request copies its arguments, and what is
    // read from the reply is copied before the event that owns it is dropped.
    unsafe {
        let queue = Owned(c::rd_kafka_queue_new(client), c::rd_kafka_queue_destroy);
        let names = c::rd_kafka_TopicCollection_of_topic_names([name.as_ptr()].as_mut_ptr(), 1);
        let names = Owned(names, c::rd_kafka_TopicCollection_destroy);
        let options = c::rd_kafka_AdminOptions_new(client, c::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_ANY);
        let options = Owned(options, c::rd_kafka_AdminOptions_destroy);
        c::rd_kafka_AdminOptions_set_request_timeout(
            options.0,
            patience.as_millis() as i32,
            ptr::null_mut(),
            0,
        );
        c::rd_kafka_DescribeTopics(client, names.0, options.0, queue.0);
        let event = loop {
            let event = Owned(c::rd_kafka_queue_poll(queue.0, 100), c::rd_kafka_event_destroy);
            if !event.0.is_null() {
                break event;
            } else if !goes_on() {
                return Err(Code::OperationTimedOut);
            }
        };
        let (code, result) =
            (c::rd_kafka_event_error(event.0), c::rd_kafka_event_DescribeTopics_result(event.0));
        if Code::from(code) != Code::NoError || result.is_null() {
            return Err(code.into());
        }
        let mut count = 0;
        let topics = c::rd_kafka_DescribeTopics_result_topics(result, &mut count);
        if count != 1 {
            return Err(Code::BadMessage);
        }
        let error = c::rd_kafka_TopicDescription_error(*topics);
        if !error.is_null() {
            return Err(c::rd_kafka_error_code(error).into());
        }
        c::rd_kafka_TopicDescription_partitions(*topics, &mut count);
        let id = copied(c::rd_kafka_Uuid_base64str(c::rd_kafka_TopicDescription_topic_id(*topics)));
        Ok(Description { id, partitions: count })
    }
}

/// A consumer's messages, a batch at a time, with no allocation for each.
pub struct Batches<'a> {
    queue: Owned<c::rd_kafka_queue_t>,
    items: Vec<Item>,
    consumer: PhantomData<&'a BaseConsumer>,
}

/// A message, the end of a partition, or an error.
#[repr(transparent)]
pub struct Item(*mut c::rd_kafka_message_t);

impl<'a> Batches<'a> {
    /// `None` for a consumer without a `group.id`.
    pub fn new(consumer: &'a BaseConsumer) -> Option<Self> {
        // SAFETY: the client is alive, and `'a` keeps it so until the queue is dropped.
        let queue = unsafe { c::rd_kafka_queue_get_consumer(consumer.client().native_ptr()) };
        let (queue, items) = (Owned(queue, c::rd_kafka_queue_destroy), Vec::with_capacity(BATCH));
        (!queue.0.is_null()).then_some(Self { queue, items, consumer: PhantomData })
    }

    /// What has arrived. If nothing has, waits up to `patience` for one item.
    pub fn next(&mut self, patience: Duration) -> &[Item] {
        self.items.clear();
        for (millis, most) in [(0, BATCH), (patience.as_millis() as i32, 1)] {
            // SAFETY: `Item` is a bare pointer, there is room for `most`, and `count` of them were written.
            unsafe {
                let room = self.items.as_mut_ptr().cast();
                let count = c::rd_kafka_consume_batch_queue(self.queue.0, millis, room, most);
                if count > 0 {
                    self.items.set_len(count as usize);
                    break;
                }
            }
        }
        &self.items
    }
}

impl Item {
    fn fields(&self) -> &c::rd_kafka_message_t {
        // SAFETY: the message is alive until `self` is dropped.
        unsafe { &*self.0 }
    }

    /// Whether both are messages of one partition.
    pub fn is_beside(&self, other: &Self) -> bool {
        let (this, that) = (self.fields(), other.fields());
        this.rkt == that.rkt && this.partition == that.partition && !self.is_event() && !other.is_event()
    }

    fn is_event(&self) -> bool {
        self.fields().err != c::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR
    }

    pub fn place(&self) -> Option<(&str, i32)> {
        let fields = self.fields();
        // SAFETY: a message holds a reference to its topic, and so to the name.
        let name =
            (!fields.rkt.is_null()).then(|| unsafe { CStr::from_ptr(c::rd_kafka_topic_name(fields.rkt)) });
        Some((name?.to_str().ok()?, fields.partition))
    }

    pub fn offset(&self) -> i64 {
        self.fields().offset
    }

    /// Empty for a null value.
    pub fn value(&self) -> &[u8] {
        let fields = self.fields();
        if fields.payload.is_null() {
            return &[];
        }
        // SAFETY: the payload has this length, and lives as long as the message.
        unsafe { slice::from_raw_parts(fields.payload.cast(), fields.len) }
    }

    /// The code and its explanation, unless this is a message.
    pub fn event(&self) -> Option<(Code, String)> {
        // SAFETY: the text lives as long as the message.
        self.is_event()
            .then(|| (self.fields().err.into(), unsafe { copied(c::rd_kafka_message_errstr(self.0)) }))
    }
}

impl Drop for Item {
    fn drop(&mut self) {
        // SAFETY: each message is given to us once.
        unsafe { c::rd_kafka_message_destroy(self.0) }
    }
}
