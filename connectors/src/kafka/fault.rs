//! Kafka's failures, sorted into those that may pass and those that someone must mend.

use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use weir_engine::Error;

/// An error that can be kept, and reported more than once.
#[derive(Debug, Clone)]
pub struct Fault {
    pub text: String,
    pub may_pass: bool,
}

impl Fault {
    pub fn passing(text: String) -> Self {
        Self { text, may_pass: true }
    }

    pub fn lasting(text: String) -> Self {
        Self { text, may_pass: false }
    }

    pub fn coded(code: Code, text: String) -> Self {
        let lasts = matches!(
            code,
            Code::TopicAuthorizationFailed
                | Code::ClusterAuthorizationFailed
                | Code::TransactionalIdAuthorizationFailed
                | Code::InvalidTransactionTimeout
                | Code::InvalidTopic
                | Code::InvalidRecord
                | Code::InvalidConfig
                | Code::PolicyViolation
                | Code::MessageSizeTooLarge
                | Code::MessageBatchTooLarge
                | Code::UnsupportedFeature
                | Code::LogTruncation
        );
        Self { text, may_pass: !lasts }
    }

    /// For `map_err`: says what was being done.
    pub fn during(action: &str) -> impl FnOnce(KafkaError) -> Self {
        move |error| match &error {
            // Its last part is the value, which may be a secret.
            KafkaError::ClientConfig(_, _, key, _) => {
                Self::lasting(format!("{action}: `{key}` is not valid"))
            }
            KafkaError::ClientCreation(cause) => Self::lasting(format!("{action}: {cause}")),
            KafkaError::Transaction(cause) => Self::coded(cause.code(), format!("{action}: {cause}")),
            _ => {
                Self::coded(error.rdkafka_error_code().unwrap_or(Code::Unknown), format!("{action}: {error}"))
            }
        }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        if fault.may_pass { Self::Unavailable(fault.text) } else { Self::Refused(fault.text) }
    }
}
