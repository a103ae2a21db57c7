use std::{fmt, io};

/// A step that the kernel refused, with the remedy if the cause is a missing privilege or feature.
#[derive(Debug)]
pub struct Error {
    action: String,
    cause: io::Error,
    needs: Option<&'static str>,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// `action` completes the words "cannot ...".
    pub(crate) fn new(action: impl Into<String>, cause: impl Into<io::Error>) -> Self {
        Self { action: action.into(), cause: cause.into(), needs: None }
    }

    /// Names the kernel feature whose absence would explain the refusal.
    pub(crate) fn needing(self, feature: &'static str) -> Self {
        Self { needs: Some(feature), ..self }
    }

    pub fn is(&self, errno: i32) -> bool {
        self.cause.raw_os_error() == Some(errno)
    }

    fn missing_feature(&self) -> Option<&'static str> {
        let unsupported = [libc::EOPNOTSUPP, libc::EPROTONOSUPPORT, libc::EAFNOSUPPORT, libc::ENOENT];
        self.needs.filter(|_| unsupported.into_iter().any(|errno| self.is(errno)))
    }

    /// Whether the cause is a missing kernel feature.
    pub fn is_unsupported(&self) -> bool {
        self.missing_feature().is_some()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot {}: ", self.action)?;
        if let Some(feature) = self.missing_feature() {
            write!(
                f,
                "the kernel lacks {feature}. Install your distribution's kernel modules, or boot a kernel that has it"
            )
        } else if self.is(libc::EPERM) || self.is(libc::EACCES) || self.is(libc::EROFS) {
            write!(f, "{}. Run as root, or in a privileged container", self.cause)
        } else {
            self.cause.fmt(f)
        }
    }
}

impl std::error::Error for Error {}

/// Names the step in which an error happened.
pub(crate) trait During<T> {
    fn during(self, action: impl fmt::Display) -> Result<T>;
}

impl<T> During<T> for io::Result<T> {
    fn during(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(|cause| Error::new(action.to_string(), cause))
    }
}

impl<T> During<T> for nix::Result<T> {
    fn during(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(io::Error::from).during(action)
    }
}

impl<T> During<T> for Result<T, rtnetlink::Error> {
    fn during(self, action: impl fmt::Display) -> Result<T> {
        let cause = |error| match error {
            rtnetlink::Error::NetlinkError(message) => message.to_io(),
            other => io::Error::other(other.to_string()),
        };
        self.map_err(cause).during(action)
    }
}
