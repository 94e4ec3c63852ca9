//! Whom a client trusts, and the certificate that it shows.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use secrecy::ExposeSecret;
use weir_engine::config::ConfigPath;
use weir_engine::{Error, Result};

use super::access::{Access, mistake};

pub(super) fn config(name: &str, access: &Access, is_encrypted: bool) -> Result<ClientConfig> {
    let provider = Arc::new(crate::tls_provider());
    let builder =
        ClientConfig::builder_with_provider(Arc::clone(&provider)).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| Error::Internal(error.to_string()))?;
    let builder = match access.trusts_anyone {
        true => {
            let anyone = Anyone(provider.signature_verification_algorithms);
            builder.dangerous().with_custom_certificate_verifier(Arc::new(anyone))
        }
        // A machine without certificates can still send plain HTTP.
        false if !is_encrypted => builder.with_root_certificates(RootCertStore::empty()),
        false => builder.with_root_certificates(authorities(name, access)?),
    };
    let Some(path) = access.certificate.as_ref().map(ConfigPath::resolve) else {
        return Ok(builder.with_no_client_auth());
    };
    let pem = std::fs::read(&path).map_err(Error::at(&path))?;
    let chain = CertificateDer::pem_slice_iter(&pem).collect::<Result<Vec<_>, _>>().ok();
    let chain = chain.filter(|chain| !chain.is_empty());
    let chain = chain.ok_or_else(|| mistake(name, &format!("finds no certificate in {}", path.display())))?;
    let key = match &access.key {
        Some(key) => PrivateKeyDer::from_pem_slice(key.reveal()?.expose_secret().as_bytes()),
        None => PrivateKeyDer::from_pem_slice(&pem),
    };
    let key = key.ok().and_then(|key| provider.key_provider.load_private_key(key).ok());
    let key = key.ok_or_else(|| mistake(name, "has no unencrypted private key for its certificate"))?;
    // Not `with_client_auth_cert`, which refuses the critical extension that marks a grid proxy.
    Ok(builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(CertifiedKey::new(chain, key)))))
}

fn authorities(name: &str, access: &Access) -> Result<RootCertStore> {
    let path = access.ca.as_ref().map(ConfigPath::resolve);
    let found = match path.as_deref() {
        Some(path) if path.metadata().map_err(Error::at(path))?.is_dir() => {
            rustls_native_certs::load_certs_from_paths(None, Some(path))
        }
        Some(path) => rustls_native_certs::load_certs_from_paths(Some(path), None),
        None => rustls_native_certs::load_native_certs(),
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(found.certs);
    match path {
        _ if !roots.is_empty() => Ok(roots),
        Some(path) => Err(mistake(name, &format!("finds no certificate in {}", path.display()))),
        None => Err(mistake(name, "needs a `ca`, since this machine trusts no authority")),
    }
}

#[derive(Debug)]
struct Anyone(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for Anyone {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
